"""What depends on JAX and the device: mapping over series, precision, sharding and tuning."""
