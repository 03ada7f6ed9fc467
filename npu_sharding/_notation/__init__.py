"""Patterns: parse them, bind them to shapes, list their rules. No torch.distributed here."""
