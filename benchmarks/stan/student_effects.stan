data {
  int N;
  int K;
  matrix[N, K] X;
  array[N] int<lower=1> group;
  array[N] int<lower=0, upper=1> y;
}
transformed data {
  int groups = max(group);
}
parameters {
  real intercept;
  vector[K] beta;
  real<lower=0> sd;
  real<lower=0> df;
  vector[groups] raw;
}
model {
  vector[groups] level = intercept + sd * raw;
  intercept ~ normal(0, 3);
  beta ~ normal(0, 2);
  sd ~ normal(0, 2);
  df ~ gamma(2, 0.1);
  raw ~ student_t(1 + df, 0, 1);
  y ~ bernoulli_logit_glm(X, level[group], beta);
}
