"""Turns what a user names on the command line into a model, an example batch and a loss.

A model is built from seed 0, and the caller's random generators are left as they were. Without `--seq`, a row with an
image or a clip has those tokens, which have no labels, and 128 more. The example is text alone if the tower takes none
of the usual layouts, but the plan still counts a gradient and optimizer state for every parameter that is not frozen.

With `--lengths`, rows are padded on the right. Labels are on the answer for a decoder, on 15% of the tokens for a
masked language model, and on all of them for token classification. `attention_mask`, `labels`, `position_ids` and their
`decoder_` forms are made anew. Any other tensor with a value for each token repeats its values, and is 0 on padding.
`verify` and dry runs take the sample's first rows, so a small batch may lack the longest.
"""
