"""Other libraries' MoE functions, under their own names: `transformer_engine`, `paddle`, `megatron`."""
