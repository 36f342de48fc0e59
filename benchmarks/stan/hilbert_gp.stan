data {
  int N;
  matrix[N, 40] basis;
  vector[N] y;
}
transformed data {
  matrix[N, 20] noise_basis = basis[:, 1:20];
  vector[40] decay = -0.25 * square(linspaced_vector(40, 1, 40) * pi() / 3);
  vector[20] noise_decay = decay[1:20];
}
parameters {
  real level_mean;
  real<lower=0> alpha_mean;
  real<lower=0> length_mean;
  vector[40] raw_mean;
  real level_noise;
  real<lower=0> alpha_noise;
  real<lower=0> length_noise;
  vector[20] raw_noise;
}
model {
  vector[40] for_mean = alpha_mean * sqrt(sqrt(2 * pi()) * length_mean)
                        * (exp(square(length_mean) * decay) .* raw_mean);
  vector[20] for_noise = alpha_noise * sqrt(sqrt(2 * pi()) * length_noise)
                         * (exp(square(length_noise) * noise_decay) .* raw_noise);
  level_mean ~ std_normal();
  alpha_mean ~ std_normal();
  length_mean ~ lognormal(-1, 0.7);
  raw_mean ~ std_normal();
  level_noise ~ std_normal();
  alpha_noise ~ std_normal();
  length_noise ~ lognormal(-1, 0.7);
  raw_noise ~ std_normal();
  y ~ normal_id_glm(basis, level_mean, for_mean, exp(level_noise + noise_basis * for_noise));
}
