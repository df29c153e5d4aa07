"""Measurements that count once, and reduce to the same number however a batch was split."""
