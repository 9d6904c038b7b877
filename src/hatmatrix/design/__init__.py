"""From formula text to terms, learned bases and columns."""
