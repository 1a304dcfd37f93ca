"""Seeded programs of what people do with a model, played on a stock engine and on ours."""
