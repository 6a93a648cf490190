"""DER++'s stored logits and spare rows. The reference runs never fill its reservoir."""

import pytest
import torch
from avalanche.core import SupervisedPlugin
from helpers import colour_benchmark, naive, steady_cnn
from torch.testing import assert_close

from avalanche_realistic.plugins import DERPlusPlusPlugin, Transforms
from avalanche_realistic.plugins.replay.derpp import SpareRowsHead


@pytest.mark.parametrize("n_classes", [None, 2, 8, 20])
def test_each_stored_image_keeps_its_own_logits_as_the_head_grows(n_classes):
    plugin = DERPlusPlusPlugin(memory_size=12, n_classes=n_classes, transforms=Transforms())
    strategy = naive(steady_cnn(), plugin, lr=0.0, train_epochs=2)  # so the logits stay current
    strategy.train(colour_benchmark().train_stream)
    model, (images, labels) = strategy.model, plugin.state.exemplars.read()
    assert len(labels) == 12 and len(labels.unique()) > 3
    assert_close(plugin.state.logits, model.head.scores(model.encode(model.prepare(images))))
    assert model(images).shape == (12, 8)


def test_new_classes_start_as_the_row_that_stood_for_them():
    head = SpareRowsHead(3, rows=1, keeps_one=True)
    head.start_task([5])
    head.table.live.data.normal_()
    before = head.table().detach()
    head.start_task([2, 0, 5])
    assert head.classes == [5, 0, 2] and head.table().equal(before[[0, 1, 1, 1]])


def test_the_first_loss_is_the_cross_entropy_over_all_rows():
    losses = []

    class Record(SupervisedPlugin):
        def after_backward(self, strategy, **kwargs):
            losses.append(strategy.loss.item())

    strategy = naive(steady_cnn(), DERPlusPlusPlugin(), Record())
    strategy.train(colour_benchmark().train_stream[0])
    assert losses[0] == pytest.approx(torch.tensor(4.0).log())  # three classes and a spare row
