"""The effect of coaching on test scores in eight schools (Rubin, 1981), by SVI and by NUTS."""

import ppl
from ppl import distributions as dist
from ppl.inference import guides, mcmc, svi

DATA = {
    "school": list("ABCDEFGH"),
    "estimate": [28, 8, -3, 7, -1, 1, 18, 12],
    "standard_error": [15, 10, 16, 11, 9, 11, 10, 18],
}


@ppl.model
def eight_schools(school, standard_error, estimate=None):
    mean = ppl.sample("mean", dist.Normal(0, 5))
    spread = ppl.sample("spread", dist.HalfCauchy(5))
    with ppl.plate("school", school.levels):
        # Written as mean + spread × offset, the effects have no funnel where the spread is small.
        offset = ppl.sample("offset", dist.Normal(0, 1))
        effect = ppl.deterministic("effect", mean + spread * offset)
    with ppl.plate("row", len(school)):
        ppl.observe("estimate", dist.Normal(effect[school.codes], standard_error), estimate)


if __name__ == "__main__":
    # No normal has the long tail of `spread`, so SVI warns that it understates that sd.
    print(svi.fit(eight_schools, guides.FullRank(), DATA, seed=0).summary(), end="\n\n")
    print(mcmc.fit(eight_schools, DATA, seed=0).summary())
