"""What `capture` and `monitor` share: taking values and gradients as they pass."""
