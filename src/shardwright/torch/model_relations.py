"""The relations of a model that the user names, for `shard` and `check`."""

from shardwright.core.dimension_relations import Relations
from shardwright.core.param_tree import ParamTree
from shardwright.formats.in_memory import read_object
from shardwright.formats.user_code import names_python
from shardwright.torch.analysis.sharding_strategies import relate
from shardwright.torch.batch import Batch
from shardwright.torch.capture import CPU, collecting_seldom
from shardwright.torch.capture.external_tensors import Constants
from shardwright.torch.models.loading import load
from shardwright.torch.models.losses import own_loss
from shardwright.torch.planning_graphs import capture_with_loss


@collecting_seldom()
def load_relations(
    source: str, rows: int | None, usual_rows: int, seq: int | None, target_seq: int | None
) -> tuple[Relations, ParamTree]:
    """Without `rows`, for as many as the user's own example has, or else for `usual_rows`."""
    loaded = load(source, 2, seq, target_seq, weights=False)
    batch = Batch.of(loaded.example)
    rows = rows or (batch.rows if names_python(source) else usual_rows)
    if batch.rows == 1:  # a size of 1 cannot be symbolic
        batch = batch.resized(2, batch.may_be_batched)
    program, _ = capture_with_loss(loaded.model, loaded.loss or own_loss, batch, constants=Constants(loaded.model, CPU))
    return relate(program, rows).relations, read_object(loaded.model)
