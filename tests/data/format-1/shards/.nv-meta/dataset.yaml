__module__: energon_mm.samples
__class__: ConvertedDataset
sample_type:
  __module__: energon_mm.samples
  __class__: RecordSample
format_version: 1
checksum: sha256:9d19492c539a57de752ce634073e0ad15c2371366ee3146703cc960ca0be35fc
