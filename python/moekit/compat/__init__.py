"""Other libraries' MoE functions: `transformer_engine`, `paddle` and `megatron`."""
