"""Datasets as VAE latents: `encode` writes shards, `verify` checks them, `decode` draws a few samples."""
