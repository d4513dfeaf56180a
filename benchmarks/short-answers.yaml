# Workload (a) of docs/performance.md: long prompts and short answers. It sorts requests to a voice assistant by topic.
# The requests come from model-written templates, and are model-labelled.
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata:
  name: short-answers
spec:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
    dtype: float32
  data:
    systemPrompt: Extract the topic.
    promptTemplate: |-
      Text: {text}
      Options: food, movie, music, weather
      Return only one word.
    train:
      configMap: {name: requests, key: train.csv}
      columns: {answer: topic}
    validation:
      - name: held-out
        configMap: {name: requests, key: validation.csv}
        columns: {answer: topic}
  grpo:
    promptsPerStep: 8
    generationsPerPrompt: 8
    maxNewTokens: 6
  rewards:
    - exactMatch: {}
  optimizer:
    learningRate: 3.0e-6
  validation:
    everySteps: 5
  stop:
    metric: accuracy
    threshold: 0.75
  maxSteps: 40
  trainer:
    gpus: 0
  generation:
    engine: transformers
    gpus: 0
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: requests
data:
  train.csv: |
    text,topic
    Reserve a table for three at a steakhouse near Quito next Tuesday at noon,food
    Get me the screening times for A Winter of Crows tonight,movie
    Play the newest album by the Low Tides on the headphones,music
    Will it be windy in Nairobi on Friday,weather
    We would like somewhere that serves paella in Osaka,food
    Which cinemas have Paper Comet on on Friday,movie
    Put on some reggae from the seventies,music
    Should I expect hail around the town centre on Friday,weather
    We would like somewhere that serves dumplings in the town centre,food
    When is Return to Saltmarsh showing in Quito,movie
    Shuffle my bluegrass favourites on the car stereo,music
    Should I expect hail around Nairobi this weekend,weather
    We would like somewhere that serves oysters in Nairobi,food
    Get me the screening times for A Winter of Crows this weekend,movie
    I feel like hearing the Low Tides right now,music
    Should I expect drizzle around Lisbon this weekend,weather
    Reserve a table for eight at a bistro near Tasmania at half past seven,food
    When is The Glass Orchard showing in Quito,movie
    Shuffle my bebop favourites on the kitchen speaker,music
    Should I expect hail around Nairobi at half past seven,weather
    Can you get two of us into a tavern in two hours,food
    Which cinemas have Paper Comet on tomorrow morning,movie
    Put on some reggae from the nineties,music
    Should I expect snow around the town centre this weekend,weather
    Reserve a table for eight at a noodle bar near Lisbon at half past seven,food
    Is The Glass Orchard still at the theatre near Osaka,movie
    Shuffle my techno favourites on the kitchen speaker,music
    Should I expect thunderstorms around northern Vermont in two hours,weather
    Reserve a table for five at a bistro near the old harbour on Friday,food
    Is The Glass Orchard still at the theatre near Tasmania,movie
    Shuffle my soul favourites on the kitchen speaker,music
    What is the forecast for the town centre next Tuesday at noon,weather
    Can you get five of us into a steakhouse next Tuesday at noon,food
    When is Seven Quiet Engines showing in northern Vermont,movie
    Play the newest single by Velvet Harbour on the headphones,music
    Will it be windy in northern Vermont on Friday,weather
    We would like somewhere that serves paella in northern Vermont,food
    Is A Winter of Crows still at the theatre near the old harbour,movie
    Put on some bluegrass from the nineties,music
    Will it be foggy in Nairobi tomorrow morning,weather
    Find a diner with falafel for five people on Friday,food
    Is Seven Quiet Engines still at the theatre near Tasmania,movie
    Shuffle my reggae favourites on the headphones,music
    How cold is it going to get in the old harbour,weather
    Find a noodle bar with ramen for three people on Friday,food
    Get me the screening times for A Winter of Crows on Friday,movie
    Shuffle my soul favourites on the headphones,music
    Will it be overcast in Quito on Friday,weather
    Reserve a table for three at a diner near Osaka on Friday,food
    Which cinemas have Seven Quiet Engines on tonight,movie
    Shuffle my bluegrass favourites on the headphones,music
    Will it be overcast in Quito next Tuesday at noon,weather
    Find a diner with ramen for two people tomorrow morning,food
    Get me the screening times for The Glass Orchard tonight,movie
    Play the newest single by Nine Lanterns on the headphones,music
    Should I expect thunderstorms around Lisbon on Friday,weather
    Find a steakhouse with falafel for three people on Friday,food
    When is The Glass Orchard showing in the old harbour,movie
    Play the newest live recording by Velvet Harbour on the car stereo,music
    Should I expect snow around Osaka at half past seven,weather
    Reserve a table for three at a noodle bar near Tasmania this weekend,food
    Get me the screening times for Return to Saltmarsh this weekend,movie
    Put on some bebop from the sixties,music
    Should I expect drizzle around the town centre on Friday,weather
    Find a noodle bar with oysters for eight people next Tuesday at noon,food
    Which cinemas have Return to Saltmarsh on at half past seven,movie
    Play the newest live recording by Velvet Harbour on the headphones,music
    What is the forecast for Lisbon this weekend,weather
    Can you get eight of us into a steakhouse tonight,food
    Get me the screening times for Seven Quiet Engines tonight,movie
    Put on some techno from the nineties,music
    Should I expect hail around Quito in two hours,weather
    Find a tavern with ramen for three people this weekend,food
    When is A Winter of Crows showing in Tasmania,movie
    Put on some techno from the seventies,music
    How humid is it going to get in the town centre,weather
    Find a tavern with paella for three people in two hours,food
    Is The Glass Orchard still at the theatre near the old harbour,movie
    Shuffle my bebop favourites on the headphones,music
    How cold is it going to get in the town centre,weather
    Can you get eight of us into a bistro in two hours,food
    Which cinemas have Seven Quiet Engines on on Friday,movie
    Play the newest single by Velvet Harbour on the car stereo,music
    Should I expect thunderstorms around Lisbon this weekend,weather
    Reserve a table for three at a diner near Osaka in two hours,food
    When is Paper Comet showing in Nairobi,movie
    Shuffle my reggae favourites on the car stereo,music
    What is the forecast for the town centre on Friday,weather
    Can you get eight of us into a diner next Tuesday at noon,food
    Is Last Ferry North still at the theatre near Quito,movie
    Play the newest single by the Copper Foxes on the kitchen speaker,music
    How hot is it going to get in the old harbour,weather
    Reserve a table for five at a bistro near Nairobi in two hours,food
    Get me the screening times for Last Ferry North on Friday,movie
    Shuffle my soul favourites on the car stereo,music
    Should I expect hail around Osaka tonight,weather
    We would like somewhere that serves ramen in Quito,food
    Which cinemas have Seven Quiet Engines on next Tuesday at noon,movie
    I feel like hearing the Copper Foxes right now,music
    Will it be foggy in Quito at half past seven,weather
    Reserve a table for three at a tavern near Nairobi tomorrow morning,food
    Which cinemas have A Winter of Crows on on Friday,movie
    I feel like hearing Nine Lanterns right now,music
    How cold is it going to get in Osaka,weather
    Can you get eight of us into a tavern in two hours,food
    Is The Glass Orchard still at the theatre near Nairobi,movie
    Put on some soul from the nineties,music
    Will it be foggy in Osaka this weekend,weather
    Reserve a table for three at a steakhouse near Osaka in two hours,food
    Get me the screening times for Last Ferry North tonight,movie
    Shuffle my techno favourites on the car stereo,music
    How humid is it going to get in Quito,weather
    Find a tavern with falafel for two people on Friday,food
    Is Paper Comet still at the theatre near Nairobi,movie
    Put on some bluegrass from the seventies,music
    What is the forecast for Quito on Friday,weather
    Can you get three of us into a steakhouse in two hours,food
    When is Seven Quiet Engines showing in Quito,movie
    Put on some bebop from the nineties,music
    Should I expect drizzle around Nairobi tomorrow morning,weather
    Reserve a table for five at a noodle bar near Tasmania in two hours,food
    When is Return to Saltmarsh showing in Osaka,movie
    Play the newest live recording by the Low Tides on the car stereo,music
    Will it be sunny in Nairobi next Tuesday at noon,weather
    Reserve a table for eight at a bistro near northern Vermont on Friday,food
    Get me the screening times for The Glass Orchard tomorrow morning,movie
    Shuffle my bluegrass favourites on the kitchen speaker,music
    Will it be foggy in Tasmania at half past seven,weather
  validation.csv: |
    text,topic
    Find a steakhouse with oysters for eight people tomorrow morning,food
    When is Last Ferry North showing in the old harbour,movie
    Shuffle my bebop favourites on the car stereo,music
    Should I expect drizzle around Nairobi on Friday,weather
    Can you get five of us into a steakhouse at half past seven,food
    When is Paper Comet showing in Quito,movie
    Shuffle my reggae favourites on the kitchen speaker,music
    What is the forecast for Nairobi in two hours,weather
    Find a noodle bar with oysters for two people next Tuesday at noon,food
    When is Last Ferry North showing in Nairobi,movie
    Play the newest single by Nine Lanterns on the kitchen speaker,music
    What is the forecast for northern Vermont on Friday,weather
    Reserve a table for three at a tavern near Quito at half past seven,food
    Is Paper Comet still at the theatre near the town centre,movie
    Play the newest album by Velvet Harbour on the headphones,music
    What is the forecast for Tasmania tonight,weather
    Reserve a table for two at a bistro near Lisbon next Tuesday at noon,food
    When is Paper Comet showing in Tasmania,movie
    I feel like hearing Velvet Harbour right now,music
    Should I expect hail around Osaka tomorrow morning,weather
    Can you get five of us into a bistro this weekend,food
    Which cinemas have Return to Saltmarsh on tomorrow morning,movie
    Play the newest single by Nine Lanterns on the car stereo,music
    What is the forecast for the town centre at half past seven,weather
    Reserve a table for eight at a diner near Nairobi tomorrow morning,food
    Get me the screening times for Seven Quiet Engines on Friday,movie
    Play the newest live recording by Nine Lanterns on the headphones,music
    What is the forecast for Lisbon in two hours,weather
    Reserve a table for two at a diner near Osaka this weekend,food
    Get me the screening times for Paper Comet at half past seven,movie
    Play the newest live recording by the Low Tides on the headphones,music
    What is the forecast for the old harbour next Tuesday at noon,weather
    We would like somewhere that serves falafel in Lisbon,food
    Is Seven Quiet Engines still at the theatre near Nairobi,movie
    Play the newest album by the Low Tides on the kitchen speaker,music
    What is the forecast for northern Vermont tomorrow morning,weather
    Can you get five of us into a tavern on Friday,food
    Get me the screening times for Paper Comet tomorrow morning,movie
    Play the newest album by Nine Lanterns on the car stereo,music
    Should I expect hail around the old harbour tomorrow morning,weather
    Reserve a table for eight at a bistro near Osaka in two hours,food
    Which cinemas have Seven Quiet Engines on in two hours,movie
    Play the newest album by Velvet Harbour on the car stereo,music
    Will it be windy in Quito on Friday,weather
    Can you get three of us into a noodle bar in two hours,food
    Is Return to Saltmarsh still at the theatre near Osaka,movie
    Put on some soul from the seventies,music
    Should I expect thunderstorms around Osaka this weekend,weather
