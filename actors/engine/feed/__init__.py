"""A feed: an endless run whose groups go to a trainer, while that changes the model's weights."""
