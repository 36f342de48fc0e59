data {
  int N;
  int K;
  matrix[N, K] X;
  array[N] int<lower=1> subject;
  array[N] int<lower=1> item;
  array[N] int<lower=0, upper=1> y;
}
transformed data {
  int subjects = max(subject);
  int items = max(item);
}
parameters {
  vector[K] beta;
  vector<lower=0>[K] sd_subject;
  cholesky_factor_corr[K] root_subject;
  matrix[subjects, K] raw_subject;
  vector<lower=0>[K] sd_item;
  cholesky_factor_corr[K] root_item;
  matrix[items, K] raw_item;
}
model {
  matrix[subjects, K] by_subject = raw_subject * diag_pre_multiply(sd_subject, root_subject)';
  matrix[items, K] by_item = raw_item * diag_pre_multiply(sd_item, root_item)';
  beta ~ normal(0, 2);
  sd_subject ~ std_normal();
  root_subject ~ lkj_corr_cholesky(2);
  to_vector(raw_subject) ~ std_normal();
  sd_item ~ std_normal();
  root_item ~ lkj_corr_cholesky(2);
  to_vector(raw_item) ~ std_normal();
  y ~ bernoulli_logit_glm(X, rows_dot_product(X, by_subject[subject] + by_item[item]), beta);
}
