"""The layers of a converted model, and what prepared layers share with them."""
