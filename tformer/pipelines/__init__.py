"""`Model`, whose methods take text in and give text, scores or a page out."""
