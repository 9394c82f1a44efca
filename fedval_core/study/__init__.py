"""Study files, their variables and the expression language."""
