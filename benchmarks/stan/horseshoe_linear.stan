data {
  int N;
  int K;
  matrix[N, K] X;
  vector[N] y;
}
transformed data {
  real expected_shrinkage = 5 / ((K - 5) * sqrt(N));
}
parameters {
  real intercept;
  real<lower=0> sigma;
  real<lower=0> tau;
  vector<lower=0>[K] local;
  vector[K] raw;
}
model {
  intercept ~ normal(0, 5);
  sigma ~ normal(0, 2);
  tau ~ cauchy(0, expected_shrinkage * sigma);
  local ~ cauchy(0, 1);
  raw ~ std_normal();
  y ~ normal_id_glm(X, intercept, tau * (local .* raw), sigma);
}
