"""The kinds of chart. Each draws itself at any width, and gives its numbers as tables."""
