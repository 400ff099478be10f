# Both hooks take their checkpoint from fpq.toml, and run when a commit changes weights or settings.
- id: fpq-check
  name: fpq check
  description: Holds the checkpoint to its limits and its baseline.
  entry: scripts/light-fpq check
  language: script
  pass_filenames: false
  files: &watched '(\.(safetensors|gguf|bin|pt|pth|npy|npz|distcp)|(fpq|pyproject)\.toml|(baseline|config|index)\.json)$'
- id: fpq-lint
  name: fpq lint
  description: Names the faults in a quantized checkpoint.
  entry: scripts/light-fpq lint
  language: script
  pass_filenames: false
  files: *watched
