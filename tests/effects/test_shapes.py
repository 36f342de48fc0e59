import numpy as np
import pytest

import ppl
from ppl import distributions as dist
from ppl.effects import seed, trace
from ppl.tracing.preparation import prepare


def in_plates(sizes, statement):
    if not sizes:
        return statement()
    with ppl.plate(f"plate{len(sizes)}", sizes[0]):
        return in_plates(sizes[1:], statement)


@pytest.mark.long
@pytest.mark.parametrize(
    ("plates", "batch", "event", "shape"),
    [
        ((), (), 0, ()),
        ((3,), (), 0, (3,)),
        ((3,), (1,), 0, (3,)),
        ((3,), (3, 2), 0, (3, 2)),
        ((3,), (1, 2), 0, (3, 2)),
        ((3,), (2,), 1, (3, 2)),
        ((3, 2), (3, 1), 0, (3, 2)),
        ((3, 2), (1, 2, 4), 1, (3, 2, 4)),
    ],
)
def test_a_latent_has_its_plates_then_batch_then_event(plates, batch, event, shape):
    prior = dist.Normal(np.zeros(batch), 1).independent(event)
    run = trace(seed(lambda: in_plates(plates, lambda: ppl.sample("x", prior)), 0))()
    assert run["x"].value.shape == shape and run["x"].log_prob.shape == shape[: len(shape) - event]
    assert len(np.unique(run["x"].value)) == run["x"].value.size


@pytest.mark.parametrize(
    ("plates", "batch"), [((3,), (2,)), ((3, 2), (3,)), ((3, 2), (2,)), ((3,), (2, 3))]
)
def test_other_batch_shapes_are_refused_with_the_mend(plates, batch):
    with pytest.raises(ppl.ModelError, match=r"'x'.*\[:, None\].*independent") as caught:
        in_plates(plates, lambda: ppl.sample("x", dist.Normal(np.zeros(batch), 1)))
    assert str(batch) in str(caught.value) and str(plates) in str(caught.value)


@pytest.mark.parametrize(
    ("plates", "batch", "observed"),
    [
        ((), (), (5,)),
        ((), (2,), (5, 2)),
        ((), (5, 1), (5, 2)),
        ((5,), (), (5, 2)),
        ((5,), (5, 1), (5, 2)),
    ],
)
def test_a_distribution_broadcasts_up_to_its_observation(plates, batch, observed):
    def statement():
        ppl.observe("y", dist.Normal(np.zeros(batch), 1), np.ones(observed))

    assert trace(lambda: in_plates(plates, statement))()["y"].log_prob.shape == observed


@pytest.mark.parametrize(
    ("plates", "batch", "observed"),
    [
        ((), (5,), (5, 1)),
        ((), (5, 1), (5,)),
        ((), (5,), ()),
        ((), (5,), (1,)),
        ((5,), (5,), (5, 1)),
        ((3,), (), ()),
        ((3,), (), (1,)),
        ((3,), (), (4,)),
        ((3,), (3,), (3, 3)),
    ],
)
def test_an_observation_never_broadcasts_up(plates, batch, observed):
    def statement():
        ppl.observe("y", dist.Normal(np.zeros(batch), 1), np.ones(observed))

    with pytest.raises(ppl.ModelError, match="'y'") as caught:
        in_plates(plates, statement)
    assert str(observed) in str(caught.value) and str(batch or plates) in str(caught.value)


def test_minibatches_are_unbiased(x64):
    def model(y):
        mean = ppl.sample("mean", dist.Normal(0, 1))
        with ppl.plate("row", 6, batch_size=2) as index:
            local = ppl.sample("local", dist.Normal(mean, 1))
        with ppl.plate("row", 6, batch_size=2) as index:
            ppl.observe("y", dist.Normal(local, 1), y[index])

    problem, values = prepare(model, np.arange(6.0)), {"mean": 0.3, "local": np.arange(6.0) ** 0.5}
    parts = [problem.trace(values, batches={"row": rows}) for rows in np.arange(6).reshape(3, 2)]
    assert parts[0]["y"].log_prob.shape == (2,)
    whole = problem.trace(values).log_joint()
    np.testing.assert_allclose(np.mean([part.log_joint() for part in parts]), whole)


@pytest.mark.parametrize(
    ("size", "words"),
    [
        (2.5, "whole number"),
        ("abc", "whole number"),
        (-1, "negative"),
        (["a", "a"], "more than once"),
    ],
)
def test_bad_plate_sizes(size, words):
    with pytest.raises(ppl.ModelError, match=f"'row'.*{words}"), ppl.plate("row", size):
        pass


def test_a_plate_keeps_its_size_and_is_not_nested_in_itself():
    def resized():
        in_plates((2,), lambda: None)
        in_plates((3,), lambda: None)

    with pytest.raises(ppl.ModelError, match="size 2 and then with 3"):
        trace(resized)()
    with pytest.raises(ppl.ModelError, match="inside itself"):
        in_plates((2,), lambda: in_plates((2,), lambda: None))
