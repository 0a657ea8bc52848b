"""Hands a trained network's weights to a new one, for fine-tuning."""

from typing import Any

import numpy as np

from cirloc_shared.site_changes import unmoved
from cirloc_training.plan import same_site
from cirloc_training.site_model import SiteModel


def inherit(model: SiteModel, parent: SiteModel, head_only: bool) -> None:
    """Receivers are matched by name. An added or moved one starts from what they have in common.

    At another site the head starts afresh. With `head_only`, every receiver that the parent has
    keeps its encoder, and no encoder will be trained.
    """
    before, after = parent.manifest.site, model.manifest.site
    kept = unmoved(before, after)

    def copy(new: Any, old: Any, names: list[str]) -> None:
        rows = [after.index(name) for name in names], [before.index(name) for name in names]
        for target, source in zip(new.weights, old.weights, strict=True):
            value = source.numpy()
            if target.name.startswith("own"):
                own = np.zeros((len(after.names), *value.shape[1:]), np.float32)
                own[rows[0]] = value[rows[1]]
                value = own
            if value.shape == tuple(target.shape):  # else z is new, and so are the last layers
                target.assign(value)

    if same_site(before, after):
        copy(model.network.head, parent.network.head, kept)
        copy(model.network.doubt, parent.network.doubt, kept)
    if model.network.encoders is not None:
        named = [name for name in after.names if name in before.names]
        copy(model.network.encoders, parent.network.encoders, named if head_only else kept)
        model.network.encoders.trainable = not head_only
    if head_only:
        model.windows = parent.windows
