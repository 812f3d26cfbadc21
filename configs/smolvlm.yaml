# Any other model with a transformers processor. The batch goes straight into its transformers class.
model:
  type: transformers
  checkpoint: HuggingFaceTB/SmolVLM-256M-Instruct
data:
  path: ../dataset
  batch_size: 2
batch_format: transformers
