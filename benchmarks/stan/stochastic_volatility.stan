data {
  int N;
  vector[N] y;
}
parameters {
  real mu;
  real<lower=0, upper=1> persistence;
  real<lower=0> sigma;
  vector[N] raw;
}
model {
  real memory = 2 * persistence - 1;
  vector[N] path = sigma * raw;
  path[1] /= sqrt(1 - square(memory));
  for (t in 2:N) {
    path[t] += memory * path[t - 1];
  }
  mu ~ normal(0, 5);
  persistence ~ beta(20, 1.5);
  sigma ~ std_normal();
  raw ~ std_normal();
  y ~ normal(0, exp(0.5 * (mu + path)));
}
