match_validation: false  # OGB allows validation data only for tuning hyperparameters.
