# Describes the Dockerfile's default environment, ops.
spec_version: 1
name: drillyard
version: 0.2.0
type: space
runtime: fastapi
port: 8000
validation:
  reward:
    range: [0.0, 1.0]
    floor_margin: 0.5
  resources:
    cpu: 1.0
    memory_mb: 1024
    disk_mb: 512
    episode_timeout_s: 1800.0
  capabilities:
    verifier:
      kind: reward_channel
  types:
    tags: [tool-use]
