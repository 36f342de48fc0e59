data {
  int N;
  int edges;
  array[edges] int<lower=1, upper=N> left;
  array[edges] int<lower=1, upper=N> right;
  real<lower=0> icar_variance;
  vector[N] x;
  vector[N] log_expected;
  array[N] int<lower=0> y;
}
transformed data {
  matrix[N, 2] X = append_col(ones_vector(N), x);
}
parameters {
  vector[2] beta;
  real<lower=0> sigma;
  real<lower=0, upper=1> rho;
  sum_to_zero_vector[N] phi;
  vector[N] theta;
}
model {
  vector[N] effect = (sigma * sqrt(rho / icar_variance)) * phi + (sigma * sqrt(1 - rho)) * theta;
  beta ~ std_normal();
  sigma ~ std_normal();
  rho ~ beta(0.5, 0.5);
  target += -0.5 * dot_self(phi[left] - phi[right]);
  theta ~ std_normal();
  y ~ poisson_log_glm(X, log_expected + effect, beta);
}
