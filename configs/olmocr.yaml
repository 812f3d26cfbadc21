# olmOCR's fine-tuning of Qwen2-VL on document pages.
model:
  type: qwen2_vl
  checkpoint: Qwen/Qwen2-VL-7B-Instruct
  image_scale: 0.5  # pages of 1,800 to 2,200 px are halved
  image_longest_side: [900, 1100]  # other pages are scaled into the same range
  train_after_stop: true  # the line break after <|im_end|> is trained too
data:
  path: ../dataset
  batch_size: 4
sequence:
  max_length: 4500
