"""Person re-identification, built on the plug-in interface and the classification task."""
