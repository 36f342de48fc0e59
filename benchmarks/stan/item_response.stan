data {
  int N;
  array[N] int<lower=1> person;
  array[N] int<lower=1> item;
  array[N] int<lower=0, upper=1> y;
}
transformed data {
  int people = max(person);
  int items = max(item);
}
parameters {
  real mu_a;
  real mu_b;
  real<lower=0> sd_a;
  real<lower=0> sd_b;
  vector[people] ability;
  vector<lower=0>[items] discrimination;
  vector[items] difficulty;
}
model {
  mu_a ~ std_normal();
  mu_b ~ normal(0, 3);
  sd_a ~ std_normal();
  sd_b ~ normal(0, 2);
  ability ~ std_normal();
  discrimination ~ lognormal(mu_a, sd_a);
  difficulty ~ normal(mu_b, sd_b);
  y ~ bernoulli_logit(discrimination[item] .* (ability[person] - difficulty[item]));
}
