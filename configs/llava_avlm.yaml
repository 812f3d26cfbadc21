# Megatron's AVLM: LLaVA-1.5 with a Whisper encoder. Without audio_checkpoint it is plain LLaVA.
model:
  type: llava_avlm
  checkpoint: llava-hf/llava-1.5-7b-hf
  audio_checkpoint: openai/whisper-small
data:
  path: ../dataset
  batch_size: 8
sequence:
  max_length: 4096
