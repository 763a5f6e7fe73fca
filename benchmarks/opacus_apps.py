"""Flower's own recipe for private training: FedAvg, with Opacus's DP-SGD at each hospital.

The model is a logistic regression. Its settings were the best of a grid, on other splits.
"""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

ROUNDS, EPOCHS, BATCH, CLIP, LEARNING_RATE = 3, 5, 256, 3.0, 1.0

Weights = dict[str, torch.Tensor]
client = ClientApp()
server = ServerApp()


def first_weights(features: int) -> Weights:
    return {"weight": torch.zeros(1, features), "bias": torch.zeros(1)}


def trained(weights: Weights, own: Mapping[str, np.ndarray]) -> Weights:
    """Return the weights after one round on a hospital's `features` and `labels`, at its `noise`."""
    from opacus import PrivacyEngine

    features, labels = torch.from_numpy(own["features"]), torch.from_numpy(own["labels"])
    model = torch.nn.Linear(features.shape[1], 1)
    model.load_state_dict(weights)
    private, optimizer, batches = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), LEARNING_RATE),
        data_loader=torch.utils.data.DataLoader(
            torch.utils.data.TensorDataset(features, labels), BATCH
        ),
        noise_multiplier=float(own["noise"]),
        max_grad_norm=CLIP,
    )
    for _ in range(EPOCHS):
        for rows, truth in batches:
            optimizer.zero_grad()
            logits = private(rows)[:, 0]
            torch.nn.functional.binary_cross_entropy_with_logits(logits, truth).backward()
            optimizer.step()
    return model.state_dict()


@client.train()
def train(message: Message, context: Context) -> Message:
    own = np.load(str(context.node_config["records"]))
    weights = trained(message.content.array_records["arrays"].to_torch_state_dict(), own)
    metrics = MetricRecord({"num-examples": len(own["labels"])})
    content = RecordDict({"arrays": ArrayRecord(weights), "metrics": metrics})
    return Message(content, reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    folder = Path(os.environ["STOCK_FOLDER"])
    hospitals = len(list(folder.glob("hospital*.npz")))
    strategy = FedAvg(fraction_evaluate=0, min_train_nodes=hospitals, min_available_nodes=hospitals)
    size = np.load(folder / "hospital0.npz")["features"].shape[1]
    result = strategy.start(grid, ArrayRecord(first_weights(size)), num_rounds=ROUNDS)
    np.save(folder / "draft.npy", result.arrays["weight"].numpy()[0])
    (folder / "draft.npy").rename(folder / "weights.npy")
