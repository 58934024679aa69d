"""Reports: their records, their files, and their forms for people and for CI."""
