# Ultravox: a language model with a Whisper, Wav2Vec2 or w2v-BERT encoder.
model:
  type: ultravox
  checkpoint: meta-llama/Llama-3.1-8B-Instruct
  audio_checkpoint: openai/whisper-small
  distill: false  # true adds the teacher's view, and needs a transcript for each clip
data:
  path: ../dataset
  batch_size: 8
sequence:
  max_length: 4096
