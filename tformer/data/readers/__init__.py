"""From the files and data sets that users name to examples of text."""
