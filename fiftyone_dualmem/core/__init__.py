"""Array types and numerical functions that need neither a database nor a model."""
