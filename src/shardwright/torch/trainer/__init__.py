"""transformers' `Trainer`, on a model that Shardwright has split."""
