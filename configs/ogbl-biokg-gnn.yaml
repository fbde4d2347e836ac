# Selected on Hetionet, converted to this dataset's layout. Not validated on ogbl-biokg itself.
max_nodes: 500
focus: 50
votes: true
match_validation: false  # OGB allows validation data only for tuning hyperparameters.
similarity_budget: 32768
regressors: 2048
