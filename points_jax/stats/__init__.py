"""Standard statistical estimators. Nothing here depends on nodes or on a method."""
