"""The name under which the Trainer's setup still knows its training data."""

from milepost.data.endless import TrainingData

Feed = TrainingData
