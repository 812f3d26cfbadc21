__class__: Recipe
__module__: megatron.energon
splits:
  train:
    blend_epochized:
    - path: ../format-1/numbered
      repetitions: 2
    - path: two-rows.jsonl
      repetitions: 6
