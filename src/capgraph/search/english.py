"""English as tools and the people who look for them use it: stop words, synonyms and stems."""

import re

STOP_WORDS = frozenset(
    """
    a about above across after again against also am among an and another any anyone anything are aren around as at
    be because been before being below between both but by can cannot could couldn did didn do does doesn doing don
    during each either else etc even ever every for from further had has have haven having he hello her here hers hey
    hi him his how however i if in including into is isn it its itself just kindly let like ll may me might mine more
    most much must my myself need needs no nor not of on onto or other others our ours per please quite rather really
    shall she should so some someone something such than thank thanks that the their them then there these they thing
    things this those though through thus to too upon us very via want wanted wants was we well were what whatever when
    where whether which while who whom whose why will wish with within without won would yet you your yours mcp
    """.split()  # noqa: SIM905
)

WEAK_WORDS = """
    able all allow already always appreciate assist assistance available based best better certain come comprehensive
    consider current currently detail detailed different down easy few find first get give given go good great help
    helpful idea important include information interested know last latest long look looking lot make many new next now
    off offer one only out over own particular possible provide regarding related relevant right same see several show
    specific specifically specified still suggest sure take tell think tool top try two type under up use used using
    various way work
""".split()  # noqa: SIM905
"""Words that are common in any request. They weigh little, even in a small catalogue where they happen to be rare."""

SYNONYMS = """
    create add new make insert
    create generate build produce compose
    delete remove erase drop destroy purge discard trash wipe clear rm
    update edit modify change alter patch amend adjust set
    get fetch retrieve read obtain load show view display
    list enumerate show browse ls
    search find query lookup locate discover seek
    run execute exec invoke launch trigger start evaluate
    start begin launch open boot
    stop halt terminate kill abort cancel end quit shutdown
    close shut dismiss resolve
    restart reboot reload
    pause suspend
    send post publish submit deliver
    save store write persist record
    copy duplicate clone
    move rename relocate transfer
    merge combine join concatenate
    split divide separate
    convert transform turn export
    check verify validate test inspect
    analyse analyze analysis analytics examine insight assess
    compare diff difference comparison versus
    count number total
    calculate compute calculator math arithmetic equation formula
    summarise summarize summary digest overview recap tldr
    monitor watch track observe
    download fetch save
    upload attach import
    install setup deploy
    deploy release ship rollout
    undo revert rollback restore
    reply respond answer
    approve accept confirm
    assign allocate delegate
    enable activate
    disable deactivate
    sort order rank
    click press tap
    type fill input enter
    navigate visit goto open browse
    scrape crawl extract spider
    recommend suggest suggestion advice
    buy purchase shop order
    book reserve reservation
    learn study course lesson tutorial education teach
    draw paint sketch render plot
    rewrite rephrase paraphrase polish proofread
    remember memory memorize recall
    compress zip archive
    encrypt cipher
    login signin authenticate auth
    directory folder dir
    file document
    doc docs documentation manual guide reference
    repo repository
    issue ticket bug
    task todo chore
    commit revision changeset
    history log past previous
    error exception failure crash bug fault
    config configuration settings preferences options
    env environment
    database db sql
    table schema column
    row record entry item
    spreadsheet sheet excel workbook worksheet xlsx csv
    presentation slide slides powerpoint ppt pptx deck
    word docx
    markdown md
    image picture photo pic img photograph illustration
    screenshot capture snapshot screen
    video movie film clip
    audio sound voice speech
    speak speech tts aloud
    transcribe transcript transcription subtitle caption
    music song playlist album
    chart graph plot diagram visualize visualization
    message chat dm text
    email mail inbox gmail
    notification alert notify reminder remind
    calendar schedule agenda
    event meeting appointment
    user account member profile person people
    customer client contact
    team group
    organization organisation org company business
    permission access role privilege
    secret credential password token
    web internet online
    website site webpage page url
    link url
    shell terminal command bash console cli
    code source script program snippet
    function method
    package library dependency module
    app application software
    kubernetes k8s
    container docker
    machine vm instance host
    postgres postgresql
    javascript js
    typescript ts
    pipeline workflow ci
    metric statistics stats measurement
    status state health
    info information details metadata describe
    tag label
    note memo
    comment remark annotation
    review rating feedback
    security vulnerability cve threat
    weather forecast temperature rain snow climate
    time clock hour timezone
    date day today
    location place address coordinates position
    map route directions navigation
    near nearby local
    travel trip vacation holiday itinerary tour journey
    flight airline plane airfare
    hotel accommodation lodging
    train rail railway
    car vehicle auto automobile
    restaurant dining eat food
    recipe cook meal dish food
    house home property apartment estate
    job career employment hiring vacancy
    resume cv
    price cost quote fee
    discount coupon deal promo
    product goods merchandise item
    pay payment charge billing
    invoice bill receipt
    money finance financial fund
    stock share equity ticker
    invest investment portfolio
    currency forex exchange
    crypto cryptocurrency bitcoin ethereum coin blockchain
    news headline article
    trending popular hot
    paper publication research academic scholarly literature
    law legal legislation regulation
    health medical medicine clinical
    exercise workout fitness
    game gaming play
    translate translation language
    tweet twitter
    recent latest newest
    big large
    quick fast
"""
"""Each line is a group of words that can stand for one another. A word in two groups does not join them."""

ABBREVIATIONS = {
    "ai": "artificial intelligence",
    "llm": "language model",
    "ml": "machine learning",
    "mr": "merge request",
    "ocr": "recognize text image",
    "pr": "pull request",
    "prs": "pull request",
    "seo": "search engine optimization",
    "stt": "speech text",
    "tts": "text speech",
    "vm": "virtual machine",
}

# The suffix patterns are written backwards and matched against the reversed word. A regex that is anchored only at
# its end is tried at every position, which would make stemming a quarter of the time to build an index.
_PLURAL = re.compile(r"s(?=[^su]..)(?!is)")
_INFLECTION = re.compile(r"(?:gni|de(?!e))(?=.*[aeiouy])")
_DERIVATION = re.compile(r"(?:tnem|ssen|luf|[ey]lba|(?:noi|evi|ro)(?=[st])|yl(?!pp)|re|la(?=ci|no))(?=....)")
_ENDING = re.compile(r"e?(?:ta[sz]i|taci|ta|[sz]i|ci)(?=.....)|(?:e|([^aeious])(?=\1))(?=...)")
_SILENT_E = re.compile(r"[^aeiou]*[aeiouy][^aeiouwxy]e")
"""One short syllable and an e. The e is kept, to tell "state" from "stat", and restored in "stating"."""
_UNSTEMMED = frozenset({"news", "canvas", "alias", "series", "string", "spring", "notion", "docker", "redis"})


def stem(word: str) -> str:
    """What the forms of a lower-case English word have in common. It need not be a word itself."""
    if word in _UNSTEMMED or not (word.isascii() and word.isalpha()):
        return word
    singular = _without(_PLURAL, word) if word[-1] == "s" else word
    if singular in _UNSTEMMED:
        return singular
    root = _without(_DERIVATION, _without(_INFLECTION, singular) if singular[-1] in "gd" else singular)
    if root != singular and _SILENT_E.fullmatch(f"{root}e"):
        return f"{root}e"
    word = root if root[-1] == "e" and _SILENT_E.fullmatch(root) else _without(_ENDING, root)
    return word[:-1] + "i" if len(word) > 3 and word.endswith("y") else word


def _without(suffix: re.Pattern[str], word: str) -> str:
    match = suffix.match(word[::-1])
    return word[: -match.end()] if match else word
