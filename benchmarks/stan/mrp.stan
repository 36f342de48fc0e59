data {
  int N;
  int K;
  matrix[N, K] X;
  array[8, N] int<lower=1> levels;
  array[N] int<lower=0> asked;
  array[N] int<lower=0> y;
}
parameters {
  real intercept;
  vector[K] beta;
  real<lower=0> sd_state;
  vector[50] raw_state;
  real<lower=0> sd_region;
  vector[5] raw_region;
  real<lower=0> sd_age;
  vector[6] raw_age;
  real<lower=0> sd_ethnicity;
  vector[4] raw_ethnicity;
  real<lower=0> sd_education;
  vector[5] raw_education;
  real<lower=0> sd_male_ethnicity;
  vector[8] raw_male_ethnicity;
  real<lower=0> sd_education_age;
  vector[30] raw_education_age;
  real<lower=0> sd_state_ethnicity;
  vector[200] raw_state_ethnicity;
}
model {
  vector[N] level = (intercept + sd_state * raw_state)[levels[1]]
                    + (sd_region * raw_region)[levels[2]]
                    + (sd_age * raw_age)[levels[3]]
                    + (sd_ethnicity * raw_ethnicity)[levels[4]]
                    + (sd_education * raw_education)[levels[5]]
                    + (sd_male_ethnicity * raw_male_ethnicity)[levels[6]]
                    + (sd_education_age * raw_education_age)[levels[7]]
                    + (sd_state_ethnicity * raw_state_ethnicity)[levels[8]];
  intercept ~ normal(0, 2);
  beta ~ std_normal();
  sd_state ~ std_normal();
  raw_state ~ std_normal();
  sd_region ~ std_normal();
  raw_region ~ std_normal();
  sd_age ~ std_normal();
  raw_age ~ std_normal();
  sd_ethnicity ~ std_normal();
  raw_ethnicity ~ std_normal();
  sd_education ~ std_normal();
  raw_education ~ std_normal();
  sd_male_ethnicity ~ std_normal();
  raw_male_ethnicity ~ std_normal();
  sd_education_age ~ std_normal();
  raw_education_age ~ std_normal();
  sd_state_ethnicity ~ std_normal();
  raw_state_ethnicity ~ std_normal();
  y ~ binomial_logit_glm(asked, X, level, beta);
}
