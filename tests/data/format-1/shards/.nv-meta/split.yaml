split_parts:
  train:
  - train-000000-000.tar
  val: []
  test: []
exclude: []
