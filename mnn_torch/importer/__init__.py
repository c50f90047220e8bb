"""From a file's records to an fx graph of torch layers."""
