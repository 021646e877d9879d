"""Generation: a model's output becomes its next input. It is the same for every kind of model."""
