"""The cases that follow from each op's dimensions. They are made last, once every range has been declared."""
