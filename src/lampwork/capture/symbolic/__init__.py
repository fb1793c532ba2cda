"""Sizes and numbers that change from call to call, followed through a real call as formulas of symbols."""
