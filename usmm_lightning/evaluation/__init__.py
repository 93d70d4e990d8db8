"""Example sources, the evaluator and its predictions."""
