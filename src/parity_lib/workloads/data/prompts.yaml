# A prompt with a `length` is cut to exactly that many tokens, so the boundaries hold under any tokenizer.
- id: proverb
  prompt: A patient gardener knows that
- id: sql
  prompt: SELECT station, AVG(rainfall) FROM
- id: german
  prompt: Der Zug nach Leipzig hat
- id: counting
  prompt: "Squares: 1, 4, 9,"
- id: python
  prompt: "def median(values):\n    ordered ="
- id: russian
  prompt: Зимой река
- id: recipe
  prompt: To keep the pastry from shrinking in the oven, first
- id: chat-one-word
  messages:
    - {role: user, content: "Say only: yes"}
- id: arabic
  prompt: تفتح المكتبة أبوابها في الصباح
- id: emoji
  prompt: "Packing list 🏕️: tent, stove, two maps,"
- id: numbered
  prompt: "Before take-off\n\n1. Close the door\n\n2. Check the fuel\n\n3."
- id: chat-turns
  messages:
    - {role: system, content: You help people mend bicycles.}
    - {role: user, content: My chain slips when I stand on the pedals.}
    - {role: assistant, content: "How old are the chain and the cassette?"}
    - {role: user, content: "About four winters, and never cleaned."}
- id: chat-french
  messages:
    - {role: user, content: "Pourquoi le ciel devient-il rouge le soir ?"}

- id: tide-63
  length: 63
  prompt: >-
    Twice a day the causeway to the island disappears. The water does not arrive as a wave; it seeps up through the
    sand on both sides, joins across the lowest stretch of road, and only then begins to flow. Drivers who ignore the
    posted times usually stop there, climb the ladder to the wooden refuge, and watch their car fill while they wait
    for the lifeboat to come round from the harbour.
- id: chinese-64
  length: 64
  decode: false
  prompt: >-
    山里的茶农在清明之前就开始忙碌。天还没亮，他们便背着竹篓上坡，只采最嫩的一芽一叶。鲜叶带回家以后要先摊开，让水分慢慢散去，然后放进热锅里用手翻炒。火候全凭经验，早一点有青草味，晚一点就焦了。
- id: shell-65
  length: 65
  prompt: |
    #!/bin/sh
    # Keep the seven newest backups and remove the rest.
    set -eu
    cd "$BACKUP_DIR"
    count=0
    for archive in $(ls -t nightly-*.tar.gz); do
        count=$((count + 1))
        if [ "$count" -gt 7 ]; then
            echo "removing $archive"
            rm -- "$archive"
        fi
    done

- id: spanish-127
  length: 127
  decode: false
  prompt: >-
    El mercado abre a las seis, pero los pescaderos llegan dos horas antes para romper el hielo y ordenar las cajas.
    Primero compran los cocineros, que miran los ojos y las agallas sin decir una palabra. Después vienen los vecinos,
    que preguntan el precio tres veces y piden una receta. A mediodía solo quedan sardinas, y quien tenga paciencia
    puede llevárselas por la mitad. Cuando se baja la última persiana, una manguera empuja las escamas hacia la calle
    y las gaviotas, que han esperado toda la mañana en el tejado, bajan por fin a inspeccionar el suelo mojado.
- id: json-128
  length: 128
  decode: false
  prompt: |
    {"greenhouse": "north", "unit": "celsius", "readings": [
      {"time": "05:30", "air": 11.4, "soil": 14.9, "vents": "closed", "note": null},
      {"time": "09:30", "air": 19.8, "soil": 15.6, "vents": "half", "note": "mist cleared"},
      {"time": "13:30", "air": 31.2, "soil": 19.3, "vents": "open", "note": "shade cloth drawn"},
      {"time": "17:30", "air": 24.7, "soil": 20.1, "vents": "half", "note": "watered beds 2 and 5"},
      {"time": "21:30", "air": 15.0, "soil": 17.8, "vents": "closed", "note": null}]}
- id: proof-129
  length: 129
  prompt: >-
    Claim: among any five points in a square of side 2, some two are at most √2 apart. Cut the square into four
    smaller squares of side 1 with one horizontal and one vertical line. There are five points and only four pieces,
    so one piece holds at least two of the points. The longest distance inside that piece is its diagonal, which has
    length √2, and the claim follows. The bound cannot be improved: put four points at the corners and the fifth at
    the centre. The same argument works in a cube, where eight pieces and nine points give a distance of √3, and in
    general it shows that crowding is unavoidable once there are more objects than boxes to put them in.

- id: rust-255
  length: 255
  decode: false
  prompt: |
    /// A queue of fixed capacity that overwrites its oldest entry when it is full.
    pub struct Ring<T> {
        slots: Vec<Option<T>>,
        head: usize,
        len: usize,
    }

    impl<T> Ring<T> {
        pub fn with_capacity(capacity: usize) -> Self {
            assert!(capacity > 0, "a ring needs at least one slot");
            Ring { slots: (0..capacity).map(|_| None).collect(), head: 0, len: 0 }
        }

        /// Adds a value, and returns the one that it pushed out.
        pub fn push(&mut self, value: T) -> Option<T> {
            let tail = (self.head + self.len) % self.slots.len();
            let evicted = self.slots[tail].replace(value);
            if evicted.is_some() {
                self.head = (self.head + 1) % self.slots.len();
            } else {
                self.len += 1;
            }
            evicted
        }

        /// Removes the oldest value.
        pub fn pop(&mut self) -> Option<T> {
            let value = self.slots[self.head].take()?;
            self.head = (self.head + 1) % self.slots.len();
            self.len -= 1;
            Some(value)
        }
    }
- id: scripts-256
  length: 256
  decode: false
  prompt: |
    The notice at the ferry landing is printed in six languages.
    English: The last boat leaves at nine. Bicycles travel free, and dogs must stay on the lower deck.
    日本語: 最終便は九時に出航します。自転車は無料です。犬は下の甲板でお願いします。
    Ελληνικά: Το τελευταίο πλοίο φεύγει στις εννέα. Τα ποδήλατα ταξιδεύουν δωρεάν.
    한국어: 마지막 배는 아홉 시에 떠납니다. 자전거는 무료이고 개는 아래 갑판에 있어야 합니다.
    हिन्दी: आख़िरी नाव नौ बजे जाती है। साइकिल का कोई किराया नहीं लगता।
    Türkçe: Son vapur saat dokuzda kalkar. Bisikletler ücretsizdir, köpekler alt güvertede kalmalıdır.
    Below it someone has added, in pencil, that the last boat has never once left at nine, and that the kiosk on the
    far side will keep a pot of soup warm for anyone who telephones ahead and asks politely.
- id: bees-257
  length: 257
  prompt: >-
    When a colony of honeybees outgrows its hive, the old queen leaves with about half of the workers and settles on
    a nearby branch. The cluster hangs there for a day or two with no roof and no stores, while a few hundred scouts
    search the countryside for a new home. A scout that finds a hollow tree walks its inner walls to measure it,
    checks that the entrance is small and high, and then returns to dance on the backs of her sisters. The better
    the site, the longer she dances. Other scouts follow the directions, inspect the place for themselves, and dance
    in turn if they agree. No bee compares two sites, and no bee is in charge. Poor options simply lose their
    supporters a little faster than good ones, because every dancer gives up after a few rounds. The decision is
    made at the site itself: once enough scouts are present there at the same moment, they fly back and signal the
    cluster to warm its flight muscles. Within an hour the whole swarm lifts off. Most of its members have never
    seen the destination, so the scouts streak through the cloud again and again in the right direction, until the
    slower bees drift the same way. Engineers who design networks without a central controller have studied this
    procedure closely, since it reaches a good answer quickly, survives the loss of any participant, and rarely ends
    in a split vote.
- id: observatory-272
  length: 272
  decode: false
  prompt: &observatory >-
    The observatory stands on a ridge above the clouds, and the road to it closes with the first snow. From then
    until spring, two technicians live there alone. Their work begins in the afternoon, when they fill the camera
    with liquid nitrogen and open the vents so that the mirror can cool to the temperature of the night air. At dusk
    they photograph the blank sky, which reveals every speck of dust on the optics, and then a series of exposures
    with the shutter closed, which reveals the noise of the detector itself. Only after both have been subtracted
    can a faint smudge be trusted to be a galaxy. The list of targets arrives by radio link from astronomers who
    have never visited. Some want the same star measured every ten minutes for a month; others want one very long
    look at nothing in particular. Wind is the usual enemy, followed by humidity, followed by a marten that has
    learned to sleep on the warm cables. When the weather shuts the dome, the technicians grease the gears, bake
    bread, and argue about the logbook, in which every fault since the opening night is written down. New staff are
    told to read all of it. Most problems, it turns out, have happened before, and the cure is often recorded in the
    margin in different ink: tighten the third bolt, replace the grey fuse, wait until morning. One entry, underlined
    twice, reports the discovery of a bright new object that moved against the stars. The next entry explains that
    it was the reflection of the kettle's indicator lamp, and that the kitchen door must be kept shut from now on.
    Since then no result leaves the mountain until the second technician has tried in earnest to make it go away,
    first by moving the telescope, then by changing the filter, and finally by turning off everything in the
    building that glows.
- id: observatory-336
  length: 336
  decode: false
  prompt: *observatory
- id: ledger-520
  length: 520
  decode: false
  prompt: |
    date,item,quantity,unit price,supplier
    03-02,rye flour,40,1.15,valley mill
    03-02,fresh yeast,6,2.80,town dairy
    03-05,caraway,2,9.40,spice import
    03-09,butter,25,7.95,town dairy
    03-11,paper bags,900,0.03,print works
    03-16,walnuts,8,12.60,hill orchard
- id: chat-long
  messages:
    - role: user
      content: >-
        Our choir rehearses in a stone hall with a very long echo. The altos say that they cannot hear the tenors,
        the tenors drag behind the piano, and fast passages turn to mud. We cannot change the building and have
        almost no money, but we do own forty folding chairs, some heavy stage curtains and a few old carpets. What
        would you try first, and how would we know whether it had helped?
