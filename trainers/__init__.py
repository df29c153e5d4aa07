"""A compact PPO and GRPO driver behind the `dataproto` command, which is its public interface."""
