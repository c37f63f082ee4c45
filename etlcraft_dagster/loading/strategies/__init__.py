"""One strategy for each load mode. To add a mode, subclass `LoadStrategy` and register it in `factory`."""
